# References for the tests. The product needs none of it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - pip
  - pip:
      - transformers==5.27.1
      - trl==1.20.0
      - peft==0.22.0
      - cloudpickle
      - ipykernel
      - nbclient
      - pytest>=8,<10
      - jsonschema==4.26.0
      - tensorboard==2.22.0
      - wandb==0.32.0
