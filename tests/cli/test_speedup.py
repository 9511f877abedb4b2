import io

import pandas as pd
import pytest

from benchharness.cli.app import run

HEADER = "algorithm,scale,budget,loss\n"
LOSSES = f"{HEADER}adam,s,100,3\nadam,s,400,2\nmine,s,100,2.5\n"


def speedups(capsys, path, baseline="adam"):
    assert run(["speedup", str(path), f"--baseline={baseline}"]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def test_it_gives_the_figures_of_wen_et_al(real_data, tmp_path, capsys):
    expected = pd.read_csv(real_data / "marin_losses.csv")
    expected.drop(columns="speedup").to_csv(tmp_path / "losses.csv", index=False)
    with pytest.warns(UserWarning, match="outside the range of adamw's"):
        found = speedups(capsys, tmp_path / "losses.csv", "adamw")
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-4, rtol=0)


def test_seeds_give_a_mean_and_an_interval_as_a_spreadsheet_saves_them(tmp_path, capsys):
    rows = [
        f"{name};s;{budget};{loss + noise * (-1) ** seed:.2f};{seed}".replace(".", ",")
        for name, budget, loss, noise in [("adam", 1, 3, 0), ("adam", 4, 2, 0), ("b", 1, 2.5, 0.02)]
        for seed in range(4)
    ]
    (path := tmp_path / "losses.csv").write_text("Algorithm;Scale;Budget;Loss;Seed\n")
    path.write_text(path.read_text() + "\r\n".join(rows))
    row = speedups(capsys, path).iloc[-1]
    assert (row.loss, row.speedup, row.extrapolated) == (2.5, pytest.approx(2), False)
    assert row.ci_high == pytest.approx(4 ** (0.5 + 3.182 * 0.02 / 3**0.5), rel=1e-3)


def test_a_misspelt_row_that_leaves_the_baseline_one_seed_gets_a_warning(tmp_path, capsys):
    rows = "adam,s,1,3,0\nadam.,s,1,2.9,1\nadam,s,4,2,0\nadam,s,4,2.1,1\n"
    (path := tmp_path / "losses.csv").write_text(f"algorithm,scale,budget,loss,seed\n{rows}")
    with pytest.warns(UserWarning, match="adam has only one seed at the scale s and the budget 1"):
        assert speedups(capsys, path).ci_low.isna().all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOSSES.replace("budget", "steps"), "no column 'budget'"),
        (HEADER, "no rows"),
        (LOSSES + "mine,s,100,2.4\n", "line 5, column algorithm: mine has this scale and budget"),
        (LOSSES + "mine,s,0,2\n", "line 5, column budget: a budget must be above 0"),
        (LOSSES + "mine,s,200,nan\n", "'nan' is no final loss"),
        (LOSSES + "Adam,s,200,2.4\n", "spells 'Adam' in another way"),
        (LOSSES.replace("adam", "adamw"), "--baseline is adam, which is not in"),
        (LOSSES.replace("adam,s,400,2\n", ""), "adam has fewer than two budgets"),
        (LOSSES.replace("400,2", "400,4"), "does not fall"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, text, message):
    (path := tmp_path / "losses.csv").write_text(text)
    assert run(["speedup", str(path), "--baseline=adam"]) == 2
    assert message in capsys.readouterr().err
