import pytest

from wastebench import ModelSpec, WastebenchError
from wastebench.cli.main import main
from wastebench.plugin_api.plugin_manager import get_plugin_manager, load_plugin_index, parse_plugin_index

ENTRY = '[[plugin]]\nname = "p"\nmodels = ["m"]\ndescription = "d"\nurl = "https://example.org/p"\ninstall = "p"\n'


def test_a_name_conflict_is_an_error_that_names_both_plugins(install_plugin):
    install_plugin("mean_model")
    install_plugin("duplicate_mean")
    with pytest.raises(WastebenchError, match=r"claimed by (?=.*mean_model)(?=.*duplicate_mean)"):
        get_plugin_manager().find_spec(ModelSpec, "mean")


def test_a_broken_plugin_is_reported_and_the_others_load(install_plugin, capsys):
    install_plugin("broken_import")
    install_plugin("mean_model")
    assert main(["models"]) == 0
    assert "broken_import (broken_import) failed to load: RuntimeError: no GPU" in capsys.readouterr().out
    assert get_plugin_manager().find_spec(ModelSpec, "mean").name == "mean"


def test_a_valid_index_is_parsed():
    assert isinstance(load_plugin_index(), list)
    assert parse_plugin_index("format = 1\n" + ENTRY)[0]["install"] == "p"


@pytest.mark.parametrize("text", [ENTRY.replace('l = "p"', 'l = "p; rm x"'), ENTRY.replace("url", "site"), ENTRY * 2])
def test_an_invalid_index_entry_is_rejected(text):
    with pytest.raises(WastebenchError, match="plugin 'p'"):
        parse_plugin_index("format = 1\n" + text)
