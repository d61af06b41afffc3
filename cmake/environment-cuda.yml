# What the CUDA build needs beside environment-cpu.yml, whose compiler and small libraries it shares.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cuobjdump
  - cuda-nvdisasm
  - cutlass>=4.3,<4.4
  - python=3.12
  - pip
  - pip:
      # The wheel requires this very version. It brings cuBLAS and NCCL with their headers.
      - torch==2.11.0
      - wheel
      # The rehearsal of scripts/gpu-check finds these here, as it would on a GPU's host.
      - transformers==5.17.*
      - pyarrow
      - pytest>=8,<10
