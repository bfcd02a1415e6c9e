"""A hook for Schemathesis. Each new size costs a boot, so it leaves out those that would be accepted."""

import schemathesis

from space.model import limits

_MEMORY_MIB = range(limits.MIN_MEMORY_MIB, limits.MAX_MEMORY_MIB + 1)
_ACCEPTED = {
    "vcpu": range(1, limits.MAX_VCPU + 1),
    "memory_mb": _MEMORY_MIB,
    "memory_mib": _MEMORY_MIB,
    "disk_mib": range(1024, limits.MAX_DISK_MIB + 1),  # A smaller one may not hold the template.
}


def _without_sizes(body):
    if not isinstance(body, dict):
        return body
    return {
        name: _without_sizes(value)
        for name, value in body.items()
        if not (type(value) is int and value in _ACCEPTED.get(name, ()))
    }


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body = _without_sizes(case.body)
