FROM python:3.11-slim AS build
RUN python -m venv /opt/killcord
COPY . /source
RUN /opt/killcord/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[kubernetes]"

FROM python:3.11-slim
COPY --from=build /opt/killcord /opt/killcord
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home killcord \
    && install -d -o killcord -m 700 /keys /keys/monitor /keys/gateway /keys/operator /keys/agents
ENV PATH=/opt/killcord/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/killcord
ENTRYPOINT ["killcord"]
CMD ["--help"]
