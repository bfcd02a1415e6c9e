services:
  main:
    depends_on:
      warehouse:
        condition: service_healthy
  warehouse:
    build: ./warehouse
    healthcheck:
      test: ["CMD", "test", "-e", "/tmp/orders.txt"]
      start_period: 4m
