# The chat clients with which the tests call the gateway. The product needs none of them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - openai==3.77.0
      - anthropic==2.25.0
      - litellm==1.115.1
      - openai-agents==0.30.0
