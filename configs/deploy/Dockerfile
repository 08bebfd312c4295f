# opserve for CPUs. From the repository's root:
#   docker build --file configs/deploy/Dockerfile --tag opserve .
FROM python:3.12-slim-bookworm

WORKDIR /src
COPY pyproject.toml README.md requirements/dev.txt ./
COPY protos protos
COPY common common
COPY client client
COPY web_proxy web_proxy
COPY server server
# The package holds a link to this file.
COPY configs/default.yaml configs/default.yaml
RUN pip install --no-cache-dir --constraint dev.txt '.[audio,structured]'
RUN useradd --uid 10001 --user-group --home-dir /tmp opserve

# Caches go under HOME, and /tmp is the one folder that must be writable.
# It listens on every address, so it starts only with OPSERVE_API_KEY, or with OPSERVE_NO_AUTH=true.
ENV HOME=/tmp OPSERVE_HOST=0.0.0.0
USER 10001:10001
WORKDIR /tmp
EXPOSE 9292 9293
ENTRYPOINT ["opserve"]
CMD ["serve", "--model-repository", "/mnt/models"]
