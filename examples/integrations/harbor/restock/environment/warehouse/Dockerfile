FROM python:3.12-slim
COPY warehouse.py /
CMD ["python", "/warehouse.py"]
