FROM python:3.12-slim
RUN command -v tmux || (apt-get update && apt-get install --yes --no-install-recommends tmux)
COPY vault /usr/local/bin/vault
RUN chmod 755 /usr/local/bin/vault
WORKDIR /app
