"""The ATen form of each operator: a function that computes it with PyTorch calls.

A form runs on fx proxies when a graph is emitted, and on tensors when its operands are constants.
A composite without a form runs as its expansion, and a plugin's operator as its numpy kernel.
`site.py` has the contract, and `elementwise.py` the simplest examples.
"""

from opgraph.families import families
from runtime.torch_backend.forms.site import Form

FORMS: dict[str, Form] = {
    name: form
    for family in families(__name__)
    for name, form in getattr(family, "FORMS", {}).items()
}
