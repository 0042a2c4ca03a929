# For Linux with an NVIDIA driver for CUDA 13, and a GPU of compute capability 7.5 or more: T4,
# A100, L40, H100 and later. CUDA 13 leaves out the V100. From the checkout:
#     conda env create --file environment.yml
name: gpuvae
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14  # cuML and cuDF have no build for 3.15
  - pip
  - pip:
      - torch==2.15.*  # 2.16 and cuML require different cuBLAS versions
      - jupyterlab
      - ipywidgets
      - -e .[rapids,test,benchmarks]
