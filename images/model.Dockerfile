# For a profile of the user's own, `workergate build` appends this to engine.Dockerfile.
COPY model-packages /opt/workergate/model-packages
RUN ["sh", "/opt/workergate/model-packages/install.sh"]

COPY model /opt/model
WORKDIR /opt/model
ARG PROFILE
ENV WORKERGATE_IMAGE=/opt/model/${PROFILE} ENGINE_PROFILE=/opt/model/${PROFILE}
# A profile that extends a file outside its folder fails here, and not on a rented machine.
RUN ["/opt/workergate/venv/bin/python", "-c", "import os, pathlib, workergate.profiles.loader as l; l.read_profile(pathlib.Path(os.environ['ENGINE_PROFILE']))"]
