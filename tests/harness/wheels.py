import zipfile


def write_wheel(directory, name, version, sources):
    """`sources` has each file's text by its path. Returns the wheel's file name."""
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path := directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, text in sources.items():
            wheel.writestr(member, text)
        for member, text in about.items():
            wheel.writestr(f"{name}-{version}.dist-info/{member}", text)
    return path.name
