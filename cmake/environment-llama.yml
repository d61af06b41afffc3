# llama.cpp as a peer for decoding. pip compiles it for this processor: conda-forge's build has no AVX2.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - gguf==0.19.0
      - ml-dtypes
      - safetensors
      - --no-binary=llama-cpp-python
      - llama-cpp-python==0.3.38 --config-settings=cmake.define.GGML_NATIVE=ON --config-settings=cmake.define.LLAVA_BUILD=OFF
