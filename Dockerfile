FROM python:3.15-slim AS build
# Optional dependencies, separated by commas. `--build-arg EXTRAS=` makes a smaller image, for JSON and MessagePack.
ARG EXTRAS=avro,protobuf,json-schema,aws
COPY . /source
RUN python -m venv /opt/juggler \
    && /opt/juggler/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.15-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/juggler /opt/juggler

# numba's cache is keyed by CPU. It stays writable, so that on another CPU a worker compiles once, before it joins.
ENV PATH=/opt/juggler/bin:$PATH \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/var/cache/juggler \
    JUGGLER_STATE_DIR=/var/lib/juggler \
    JUGGLER_HTTP=0.0.0.0:6066
COPY deploy/compile.py /opt/juggler/compile.py
# Any user id may run the image, as on OpenShift. A subprocess must be able to enter the working directory.
RUN mkdir /var/cache/juggler /var/lib/juggler \
    && python /opt/juggler/compile.py \
    && chmod -R a+rwX /var/cache/juggler /var/lib/juggler \
    && find /tmp -mindepth 1 -delete
USER 10001
WORKDIR /var/lib/juggler

VOLUME /var/lib/juggler
EXPOSE 6066
HEALTHCHECK --interval=10s --timeout=5s --start-period=3m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 6066); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["juggler"]
CMD ["--help"]
