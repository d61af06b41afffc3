# The benchmarks' peers, at their current releases. The product and its tests need none of it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - gperftools
  - libopenblas=*=openmp*
  - matplotlib-base
  - pip
  - pip:
      - transformers==5.27.1
      - trl==1.21.0
      - peft==0.22.0
