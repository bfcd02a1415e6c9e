services:
  main:
    depends_on:
      warehouse:
        condition: service_healthy
  warehouse:
    build: ./warehouse
    healthcheck:
      test: ["CMD", "test", "-e", "/tmp/orders.txt"]
      interval: 3s
      retries: 100
