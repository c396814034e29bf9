# An engine's upstream image, plus workergate in an environment of its own, plus Redis.
# `workergate build` supplies the context and the arguments; the engine's profile has the rest.
ARG BASE
FROM ${BASE}
USER root

COPY install-runtime.sh requirements.lock /opt/workergate/
RUN ["sh", "/opt/workergate/install-runtime.sh"]

EXPOSE 3000
HEALTHCHECK --interval=30s --timeout=10s --start-period=1h CMD ["workergate", "status"]
ENTRYPOINT ["tini", "-s", "--", "workergate-start"]

COPY packages /opt/workergate/packages

# A score that was measured on another base is not used.
ARG BASE_ID
ENV WORKERGATE_ENGINE_IMAGE=${BASE_ID}

ARG ENGINE
# The name is kept twice, because a template may set BACKEND to another profile.
ENV WORKERGATE_IMAGE=${ENGINE} BACKEND=${ENGINE} MODEL_LOG=/var/log/workergate/engine.log
