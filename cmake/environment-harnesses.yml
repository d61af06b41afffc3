# The agent frameworks that scripts/agent-check trains.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - mini-swe-agent==2.4.6
      - verifiers==0.4.0
