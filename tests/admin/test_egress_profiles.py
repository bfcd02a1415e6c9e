"""Conditions on storing an egress profile. tests/gateway tests what a profile allows."""

from concurrent.futures import ThreadPoolExecutor

import pytest

PATH = "/v1/egress-profiles/conditional"


@pytest.fixture
def put(api):
    yield lambda *allow, **conditions: api.http.put(PATH, json={"allow": allow, **conditions})
    api.http.delete(PATH)


def reason(answer):
    assert answer.status_code == 409
    return {each["key"]: each["value"] for each in answer.json()["details"]}["reason"]


def test_a_profile_is_replaced_only_on_the_conditions_given(api, put):
    assert reason(put("a.test", expected=[])) == "changed"
    first = put("a.test:443,8443", "*.c.test", replace=False).raise_for_status().json()
    assert reason(put("b.test", replace=False)) == "exists"
    assert reason(put("b.test", expected=["a.test", "*.c.test"])) == "changed"
    assert first in api.http.get("/v1/egress-profiles").json()["data"]
    assert put(expected=first["allow"]).json() == {"name": "conditional", "allow": [], "source": "api"}
    assert reason(put("b.test", replace=False)) == "exists"
    assert put("b.test").status_code == 200


def test_one_of_several_concurrent_creates_wins(put):
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda number: put(f"{number}.test", replace=False), range(6))
    assert sorted(answer.status_code for answer in answers) == [200] + [409] * 5
