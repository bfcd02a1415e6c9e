FROM base
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make pkg-config python3-dev \
    && apt-get clean
RUN <<'END'
set -e
# {packages}
END
