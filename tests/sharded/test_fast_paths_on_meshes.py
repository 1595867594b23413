import fast_paths
import pytest
from hypothesis import given


@pytest.mark.timeout(0)
@fast_paths.make_settings(default_example_count=8)
@given(fast_paths.SEEDS)
def test_fast_paths_agree_on_meshes(seed):
    fast_paths.assert_fast_path_matches_reference(seed, ("auto", "auto", "explicit", "manual", None))
