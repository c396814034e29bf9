from workergate_router.state.copy import StateCopy


def test_a_write_that_failed_is_made_up_for(tmp_path):
    (path := tmp_path / "state.json").mkdir()  # so the file cannot be written
    copy = StateCopy(path)
    copy.write({"red": 1})

    path.rmdir()
    copy.write({"red": 1})

    assert StateCopy(path).read(dict[str, int]) == {"red": 1}
