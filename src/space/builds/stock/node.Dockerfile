FROM base
RUN apt-get update && apt-get install --yes --no-install-recommends nodejs npm && apt-get clean
