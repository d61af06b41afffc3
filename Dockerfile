# This file has not been built. It runs scripts/install, which is tested without it.
#
#   docker build -t troupe .                                  # add --build-arg BACKEND=cuda for NVIDIA GPUs
#   docker run --rm -v "$PWD:/runs" troupe train run.json     # add --gpus all for those
#   apptainer build troupe.sif docker-daemon://troupe:latest

FROM --platform=linux/amd64 debian:12 AS build
ARG BACKEND=cpu
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl
COPY . /src
RUN TROUPE_BACKEND=$BACKEND /src/scripts/install /opt/troupe --component runtime

FROM --platform=linux/amd64 debian:12-slim
# Python is for rewards and tools, and ssh for `troupe launch`.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates openssh-client python3 \
  && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/troupe /opt/troupe
ENV PATH=/opt/troupe/bin:$PATH
WORKDIR /runs
ENTRYPOINT ["troupe"]
