# The image for mpijob.yaml. From the root of the checkout:
#
#   docker build -f launch/Dockerfile -t bytesched-train .
FROM python:3.15-slim

# The MPI operator starts ranks by ssh, with a key that it mounts in /root/.ssh.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir -p /run/sshd \
    && echo "StrictModes no" > /etc/ssh/sshd_config.d/mpi.conf \
    && printf '%s\n' "StrictHostKeyChecking no" "UserKnownHostsFile /dev/null" \
        "ConnectionAttempts 10" > /etc/ssh/ssh_config.d/mpi.conf

WORKDIR /app
COPY pyproject.toml LICENSE ./
COPY bytesched bytesched
# CuPy's CUDA release must be that of the torch build.
ARG EXTRAS=examples,cupy-cuda13
RUN pip install --no-cache-dir ".[${EXTRAS}]" && rm -r bytesched build

# Put your own training code here.
COPY examples examples
