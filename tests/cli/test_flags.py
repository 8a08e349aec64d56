import dataclasses
from pathlib import Path

import pytest

from jaxls.cli.command import run_command
from jaxls.cli.flags import parse_flags
from jaxls.config import Config
from jaxls.data.rules import CURRENT_RULES
from jaxls.main import main
from jaxls.storage.schema import RunDescription
from jaxls.storage.workdir import Workdir

FLAG_FILE_TEXT = "--smoothing=ols,alpha=0.3\n--epochs=3\n--tta\n--workdir=my runs/größe#1\n"
EXPECTED_CONFIG = Config(smoothing="ols,alpha=0.3", epochs=3, tta=True, workdir="my runs/größe#1")


def parse_config(arguments):
    return Config(**parse_flags(arguments, Config)[0])


@pytest.mark.parametrize(
    "content",
    [
        FLAG_FILE_TEXT.encode(),
        FLAG_FILE_TEXT.encode("utf-8-sig"),
        FLAG_FILE_TEXT.encode("utf-16"),
        FLAG_FILE_TEXT.replace("\n", "\r\n").encode(),
        FLAG_FILE_TEXT.replace("\n", "\r").encode(),
        FLAG_FILE_TEXT.replace("\n", "  \t\n\n  ").encode(),
        ("# it's mine\n// and this\n" + FLAG_FILE_TEXT.replace("\n", "  # why's that --epochs=9\n")).encode(),
        FLAG_FILE_TEXT.replace("\n", " \\\n").encode(),
        FLAG_FILE_TEXT.replace("\n", " ").encode(),
        b"--smoothing ols, alpha=0.3\n--epochs 3\n--tta true\n--workdir " + "my runs/größe#1".encode(),
        """--smoothing="ols,alpha=0.3" # a\n--epochs = '3'\n--tta=True\n--workdir “my runs/größe#1”""".encode(),
    ],
)
def test_flag_file_in_any_encoding_and_syntax_gives_the_same_config(content):
    Path("custom.flags").write_bytes(content)
    assert parse_config(["--flagfile", "custom.flags"]) == EXPECTED_CONFIG


def test_flag_file_when_nested_is_relative_and_later_flags_override_it():
    Path("study/shared").mkdir(parents=True)
    Path("study/run.flags").write_text("--epochs=1\n--flagfile shared/base.flags\n--seed=5")
    Path("study/shared/base.flags").write_text("--flagfile=ols.flags\n--epochs=3\n--seed=4\n--batch_size=64")
    config = parse_config(["--flagfile=study/run.flags", "--batch_size=32", "--notta"])
    assert (config.optimizer, config.epochs, config.seed, config.batch_size, config.tta) == ("muon", 3, 5, 32, False)


def test_flag_file_named_like_a_preset_takes_precedence_and_can_include_it():
    Path("ols.flags").write_text("--flagfile=ols.flags\n--epochs=77")
    config = parse_config(["--flagfile=ols.flags"])
    assert (config.smoothing, config.epochs) == ("ols", 77)


def test_presets_for_cifar_differ_only_in_smoothing():
    configs = [parse_config([f"--flagfile={name}.flags"]) for name in ("hard", "ls", "ols")]
    assert [config.smoothing for config in configs] == ["hard", "uniform,epsilon=0.2", "ols"]
    assert len({dataclasses.replace(config, smoothing="hard") for config in configs}) == 1


def test_parse_flags_with_a_fraction_returns_a_float():
    assert parse_config(["--attack_epsilon=4/255"]).attack_epsilon == 4 / 255


def test_parse_flags_with_stored_flags_reproduces_the_config(tmp_path):
    config = parse_config(
        ["--flagfile=ls.flags", "--noflip", "--smoothing=maxsup,weight=0.1..0.2", f"--data_dir={tmp_path}/bob's #1"]
    )
    workdir = Workdir(tmp_path)
    description = RunDescription(config.get_fields("recipe"), False, None, CURRENT_RULES, [], [], [], None, None, {})
    workdir.write_description(description, config.get_metric_flags() | config.get_fields("placement"))
    assert parse_config([f"--flagfile={workdir.flags}"]) == config


def test_get_workdir_by_default_depends_only_on_the_canonical_recipe():
    assert Config(data_dir="x", smoothing="ols,alpha=0.5").get_workdir() == Config(smoothing="ols").get_workdir()
    assert Config(epochs=3).get_workdir() != Config(epochs=4).get_workdir()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--smoothing=osl", "did you mean 'ols'"),
        ("--smoothing=uniform,epsilom=0.1", "did you mean 'epsilon'"),
        ("--smoothing=ols,alpha=2", "alpha must be at most 1"),
        ("--smoothing=ps_kd --mixup=0.2", "cannot be used with --mixup"),
        ("--model=resnet81", "did you mean 'resnet18'"),
        ("--dataset=imagenet", "choose from"),
        ("--batchsize=8", "did you mean '--batch_size'"),
        ("--epochs=0", "--epochs must be at least 1"),
        ("--epochs=many", "--epochs=many"),
        ("--learning_rate=nan", "finite"),
        ("--workdir --epochs=2", "--workdir requires a value"),
        ("--workdir=s3://bucket/run", "--workdir=s3://bucket/run must be a local directory or a gs:// path"),
        ("--attack_epsilon=8", "at most 1"),
        ("--attack_epsilon=8/0", "finite"),
        ("--attacks=fgsm,pdg", "did you mean 'pgd'"),
        ("--scales=0.5,0.75", "must end with 1"),
        ("--scales=16,32", "must be comma-separated fractions"),
        ("--resize=256", "requires an --image_size of at most 256"),
        ("--noise=pair", "requires a nonzero --noise_rate"),
        ("--freeze_backbone", "requires a pretrained"),
        ("--coordinator=127.0.0.1:1", "must be set together"),
        ("--dataset=digits --accelerator=tpu", "JAX finds none"),
        ("--dataset=digits --accumulate=3", "not divisible by --accumulate=3"),
        ("--dataset=digits --human_votes=faulty.py", "not a .npy file"),
        ("ols.flags", "unexpected argument 'ols.flags'"),
        ("--flagfile=ols.flag", "did you mean 'ols.flags'"),
        ("--flagfile=loop.flags", "includes itself"),
        ("--flagfile=yaml.flags", "yaml.flags, line 2"),
        ("--flagfile=quote.flags", "quote.flags, line 1"),
        ("--flagfile=empty.flags", "is empty"),
        ("--flagfile=.", "directory"),
        ("--dataset=digits --train_examples=9", "cannot cover all 10 classes"),
        ("--dataset=digits --train_examples=2000", "exceeds the 1437"),
        ("--dataset=digits --smoothing=faulty:factory", "faulty:factory, line 2: AttributeError"),
        ("--smoothing=faulty:factroy", "did you mean 'factory'"),
        ("--dataset=digits --period_steps=5000", "--period_steps=5000 must be less than the run's 220 steps"),
    ],
)
def test_main_with_invalid_flags_prints_one_line_and_writes_nothing(arguments, message, capsys, monkeypatch, tmp_path):
    Path("faulty.py").write_text("def factory():\n    return lambda learned, batch: batch.lables")
    monkeypatch.syspath_prepend(tmp_path)
    Path("loop.flags").write_text("--flagfile=loop.flags")
    Path("empty.flags").touch()
    Path("yaml.flags").write_text("\nepochs: 3")
    Path("quote.flags").write_text('--workdir="unfinished')
    assert run_command(main, arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_main_with_help_lists_only_its_own_flags(capsys):
    assert run_command(main, ["--help"]) == 0
    listed_flags = {
        line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines() if line.startswith("  --")
    }
    assert listed_flags == {"--flagfile", *(f"--{field.name}" for field in dataclasses.fields(Config))}
