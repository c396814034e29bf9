# The one image of the proxy, the reporter, the bencher and the router. compose.yaml builds it.
ARG PYTHON_IMAGE
FROM ${PYTHON_IMAGE}

ENV PATH=/opt/workergate/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY images/requirements.lock /opt/workergate/
# A new volume takes its mode from these folders, and SERVICES_USER can be anyone.
RUN python3 -m venv /opt/workergate/venv \
    && pip install --quiet --requirement /opt/workergate/requirements.lock \
    && useradd --uid 10001 --no-create-home --home-dir /tmp workergate \
    && install -d -m 777 /state /workspace /var/log/engine

COPY . /opt/workergate/source
RUN chmod -R a+rX /opt/workergate/source \
    && pip install --quiet --no-deps /opt/workergate/source \
    && install /opt/workergate/source/images/healthcheck.sh /usr/local/bin/healthcheck

USER 10001:10001
WORKDIR /app
ENTRYPOINT ["bash", "/opt/workergate/source/images/services-entrypoint.sh"]
