import re

import pytest

from pipeline.params.loading import validate_params
from pipeline.scaffold.recipes import load_recipe
from pipeline.sweeps.space import SearchSpace
from serving.common.yaml_files import parse_yaml
from serving.errors import UserError


@pytest.mark.parametrize("recipe", ["objects", "mnist-fast"])
def test_example_in_the_missing_sweep_error_is_valid_for_the_recipe(recipe):
    content = load_recipe(recipe, [])
    with pytest.raises(UserError, match="sweep is not set") as error:
        SearchSpace(validate_params(content, recipe))
    example = parse_yaml(re.search("`(.+)`", str(error.value))[1], "example")

    space = SearchSpace(validate_params(content | example, recipe))

    assert [len(values) for values in space.values.values()] == [3]
