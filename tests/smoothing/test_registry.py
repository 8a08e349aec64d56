import subprocess
import sys
import types

import pytest

import jaxls
from jaxls.errors import InputError
from jaxls.smoothing.registry import METHODS, build_method, canonicalize_spec


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ols,alpha=0..1.5", "ols: alpha must be at most 1"),
        ("ols,alpha=half", "finite number"),
        ("ols,alpha=nan", "finite number"),
        ("ols,alhpa=1", "did you mean 'alpha'"),
        ("ols,0.5", "option=value"),
        ("self_adaptive,start_epoch=0..3", "finite number"),
        ("generalized_ce,q=0", "above 0"),
        ("prior,distribution=missing.npy", "cannot read missing.npy"),
        ("missing:factory", "No module named 'missing'"),
    ],
)
def test_build_method_with_invalid_spec_raises(spec, message):
    with pytest.raises(InputError, match=message):
        build_method(spec)


def test_canonicalize_spec_of_equivalent_specs_gives_the_same_string():
    assert canonicalize_spec(" ols , alpha = .50 ,") == "ols"
    assert canonicalize_spec("mbls,weight=0..1,margin=6") == canonicalize_spec("mbls,margin=6.0,weight=0.0..1.0")


def test_build_method_with_unresolvable_annotations_succeeds(monkeypatch):
    def factory(epsilon: OnlyForTypeCheckers = 0.1):  # noqa: F821
        return jaxls.uniform(epsilon)

    monkeypatch.setitem(sys.modules, "user_module", types.SimpleNamespace(factory=factory))
    assert canonicalize_spec("user_module:factory,epsilon=0.1") == "user_module:factory"
    assert isinstance(build_method("user_module:factory,epsilon=0.2"), jaxls.Method)


def test_package_exports_every_registered_method():
    assert all(getattr(jaxls, name) is factory for name, factory in METHODS.items())


def test_package_resolves_every_name_in_all():
    assert [getattr(jaxls, name).__name__ for name in jaxls.__all__] == jaxls.__all__


def test_package_import_loads_no_trainer_dependency_and_changes_no_setting():
    script = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
from jaxls import binary_cross_entropy, cross_entropy, linear_cross_entropy, ols  # `import jaxls` loads no submodule
assert before == (dict(os.environ), dict(jax.config.values))
assert not {"chex", "flax", "optax", "orbax", "matplotlib", "sklearn", "pooch", "psutil"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
