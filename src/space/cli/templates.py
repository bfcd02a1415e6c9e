"""Commands for templates."""

from typing import Annotated

import typer

app = typer.Typer(name="template", help="Root filesystems that sandboxes start from.", no_args_is_help=True)


@app.command()
def store(template: Annotated[str, typer.Argument(help="NAME, NAME:TAG or NAME@sha256:DIGEST.")]) -> None:
    """Put a template in the object store, and print its digest."""
    from space.client import Client

    with Client() as client:
        print(client.store_template(template))


@app.command()
def register(
    template: Annotated[str, typer.Argument(help="The NAME or NAME:TAG to give it.")],
    bucket: Annotated[str, typer.Argument(help="Another installation's object store: s3://BUCKET/PREFIX.")],
    digest: Annotated[str, typer.Argument(help="As `space template store` printed it there.")],
) -> None:
    """Copy a template from a bucket that the operator trusts."""
    from space.client import Client

    with Client() as client:
        client.register_template(template, bucket=bucket, digest=digest.strip().lower())
