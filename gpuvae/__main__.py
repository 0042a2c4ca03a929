from gpuvae.cli import main

main()
