# Each hook runs from the locked environment, which `bin/test --version` makes. None downloads anything.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        language: system
        entry: .venv/bin/ruff check --force-exclude
        types_or: [python, pyi, pyproject]
        require_serial: true
      - id: ruff-format
        name: ruff format
        language: system
        entry: .venv/bin/ruff format --force-exclude --check
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: secrets
        name: secret scanner
        language: system
        entry: .venv/bin/detect-secrets-hook
        types: [text]
        args:
          # Without this, it would try what it finds against the service that it seems to be for.
          - --no-verify
          - --plugin=tools/secret_patterns.py
          # These two take every checksum, and every variable named `secret`, for one.
          - --disable-plugin=HexHighEntropyString
          - --disable-plugin=KeywordDetector
          # The stand-ins of examples and tests.
          - --exclude-secrets=(?i)^(password|hunter2|pw|secret)$
