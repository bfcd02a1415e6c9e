FROM python:3.12-slim
ENV LEVEL=ERROR
WORKDIR /app
COPY server.txt .
RUN sort server.txt >server.log && rm server.txt
