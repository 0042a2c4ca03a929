"""Registration of T1 scans, as tensor code that runs on any device and does no file output."""
