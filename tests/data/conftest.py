import pytest

from ds_lowrank.data import shards


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_LOWRANK_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Mocks the hub: `hub[name, config] = {split: files}`, streamed by the real `datasets`."""
    import datasets

    files, load_dataset = {}, datasets.load_dataset

    def load_mock(name, config, streaming):
        if (name, config) not in files:
            raise FileNotFoundError(f"the hub has no {name}")
        return load_dataset("json", data_files=files[name, config], streaming=streaming, cache_dir=tmp_path / ".hub")

    monkeypatch.setattr(datasets, "load_dataset", load_mock)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(shards, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(shards, "HUB_RETRY_DELAYS", (0, 0))
    return files
