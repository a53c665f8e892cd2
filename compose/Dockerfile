# `egressgate up` builds this. By hand, from the repository's root: docker build -f compose/Dockerfile -t egressgate:local .
# The base needs Python 3.12 or newer with pip, and either apt or both iptables and iproute2.
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN if ! command -v iptables-nft-restore || ! command -v ip; then \
        apt-get update && apt-get install --yes --no-install-recommends iptables iproute2 && rm -rf /var/lib/apt/lists/*; \
    fi

COPY requirements/runtime.lock /opt/egressgate/
RUN python -m pip install --quiet --no-cache-dir --disable-pip-version-check --no-deps --require-hashes \
        --target /opt/egressgate --requirement /opt/egressgate/runtime.lock

COPY egressgate /opt/egressgate/egressgate
COPY netpolicy /opt/egressgate/egressgate/netpolicy
COPY proxy /opt/egressgate/egressgate/proxy
RUN python -m compileall -q /opt/egressgate/egressgate

ENV PYTHONPATH=/opt/egressgate
USER 65532:65532
ENTRYPOINT ["python", "-m", "egressgate"]
CMD ["serve"]
