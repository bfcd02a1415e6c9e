"""Routes that say who a key is, and that sign a browser in with a key's rights."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from space.api.dependencies import ApiKeys, CurrentCaller, CurrentSettings
from space.api.middleware import csrf, revocation
from space.api.middleware.auth import ERRORS, management_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import Body, text_up_to
from space.api.schemas.responses import Ok
from space.model.tenancy import Role

router = management_router("sign-in", writes=Role.READ_ONLY)
open_router = APIRouter(prefix="/v1", tags=["sign-in"], responses=ERRORS)


class Identity(BaseModel):
    organization: str
    project: str
    key_name: str
    role: Role
    is_operator: bool


class SignInLink(BaseModel):
    url: str = Field(description="It works once.")
    expires_at: datetime


class SignIn(Body):
    code: Annotated[str, text_up_to(256)] = Field(repr=False)


class ConsoleToken(BaseModel):
    token: str = Field(description="It stands in for the key that made the link.")
    expires_at: datetime


@router.get("/whoami", openapi_extra=INCUBATING)
async def get_identity(caller: CurrentCaller) -> Identity:
    """Get the API key's organization, project, name and role."""
    return Identity.model_validate(vars(caller))


@router.post("/sign-in-links", status_code=201, openapi_extra=INCUBATING)
async def create_sign_in_link(
    request: Request, api_keys: ApiKeys, caller: CurrentCaller, settings: CurrentSettings, response: Response
) -> SignInLink:
    """Make a link that signs a browser in to the console."""
    code, expires_at = await api_keys.create_sign_in_code(caller)
    origin = settings.public_url or str(request.base_url).rstrip("/")
    response.headers["Cache-Control"] = "no-store"
    # A fragment reaches neither a server's log nor a Referer.
    return SignInLink(url=f"{origin}/console/#code={code}", expires_at=expires_at)


@open_router.post("/sign-in", openapi_extra=INCUBATING | {"security": []})
async def sign_in(request: Request, api_keys: ApiKeys, body: SignIn, response: Response) -> ConsoleToken:
    """Exchange a link's code for a token."""
    csrf.require_same_origin(request)
    token, expires_at = await api_keys.redeem_sign_in_code(body.code)
    request.app.state.authorizer.record(request, await api_keys.authenticate(token), 200)
    response.headers["Cache-Control"] = "no-store"
    return ConsoleToken(token=token, expires_at=expires_at)


@router.post("/sign-out", openapi_extra=INCUBATING)
async def sign_out(request: Request, api_keys: ApiKeys, caller: CurrentCaller) -> Ok:
    """Revoke the console token that the request carries."""
    revocation.unbind(request)
    await api_keys.sign_out(caller)
    return Ok()
