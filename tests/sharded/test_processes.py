from pathlib import Path

import pytest

from tests.distributed.harness import Launch, checks_in
from tests.kit import by_hand, chunks, data, make, net, run, same, script, torchrun
from tests.language.parts import LIBRARIES, llama
from trainer import Classifier

pytestmark = [pytest.mark.slow, pytest.mark.preloaded(*LIBRARIES)]

FILE = Path(__file__).with_name("checks.py")
ON_FOUR = [
    name for name in checks_in(FILE) if any(word in name for word in ("from_files", "a_resume", "another_layout"))
]


def launch(count, folder, names=None):
    llama().save_pretrained(folder / "base", max_shard_size="8KB")
    return Launch(FILE, count, folder, names)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return launch(2, tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("name", checks_in(FILE))
def test_two_processes(launched, name):
    launched.assert_passed(name)


def test_four_processes(tmp_path):
    launched = launch(4, tmp_path, ON_FOUR)
    for name in ON_FOUR:
        launched.assert_passed(name)


def test_a_kill_during_a_background_save_leaves_a_good_checkpoint():
    script(
        """
        from torch.distributed.checkpoint import FileSystemWriter

        write_data = FileSystemWriter.write_data

        def dying(self, *arguments):
            result = write_data(self, *arguments)
            if "shards_4" in str(self.path) and os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        FileSystemWriter.write_data = dying
        job = dict(task=Classifier(), train_dataset=data(), shuffle=False, batch_size=2, save_n_checkpoints=1)
        fit(net(), **job, sharding="fsdp", save_step=2)
        """
    )
    assert run([*torchrun(2), "train.py"], status=None).returncode != 0
    (folder,) = Path("output").iterdir()
    assert list(folder.glob("shards_4_*/*")) and [each.name for each in folder.glob("*.pth")] == ["checkpoint_2.pth"]
    trainer = make(net(), task=Classifier(), train_dataset=data(), shuffle=False, continue_path=str(folder))
    trainer.fit()
    same(trainer.model, by_hand(net(), chunks(data(), 4)), exact=False)
    assert not list(folder.glob("shards_4_*"))
