import fast_paths
import pytest
from hypothesis import given

pytestmark = pytest.mark.extended


@pytest.mark.timeout(0)
@fast_paths.make_settings(default_example_count=20)
@given(fast_paths.SEEDS)
def test_fast_paths_agree_on_one_device(seed):
    fast_paths.assert_fast_path_matches_reference(seed)
