# Open MPI's mpirun, for scripts/cluster-check. The product does not link to it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openmpi>=5,<6
