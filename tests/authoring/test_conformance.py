import wastebench


def test_check_reports_each_contract_violation(install_plugin):
    install_plugin("nonconforming_model")
    checks = wastebench.check_plugin("nonconforming")
    assert [check.passed for check in checks] == [True, True, False, False, False, False]
