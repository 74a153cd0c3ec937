"""`report.html`, from a run's `results.json` and whichever of its stages' folders remain."""

from criticr_jax.comparing import RESULTS
from criticr_jax.data.folders import MANIFEST, open_folder, read_json
from criticr_jax.data.locations import Location
from criticr_jax.evaluation import tables
from criticr_jax.evaluation.page import REPORT, Section, write_page
from criticr_jax.evaluation.verdict import verdict_on_training
from criticr_jax.reporting import figures
from criticr_jax.reporting.tables import critic_table, mining_table, selection_table, training_table
from criticr_jax.reporting.viewer import pack_viewer
from criticr_jax.stopping.report import trade_off_section
from criticr_jax.stopping.tables import stopper_notes
from criticr_jax.training.curves import CURVES, read_curves

_SYSTEMS = (
    "baseline is the base retriever alone, and critic-r-zero adds the critic. critic-embed is the "
    "trained retriever alone, and critic-r adds the critic to it. Gold recall is the share of gold "
    "passages that the reasoner was given. Means weigh each data set equally. A gain whose "
    "interval holds 0 may be chance."
)
_EQUAL_BUDGET = "equal-budget has no critic, and gets as many passages as the critic may retrieve."
_SELECTION = (
    "Each candidate searched again for the sub-queries of questions that were not mined. A blend "
    "goes that share of the way from the starting model to the trained one. These figures chose "
    "the model, so they flatter it; those under Quality do not."
)
_CRITIC = (
    "Precision is the share of accepted attempts that hold a gold passage, and recall the share of "
    "attempts with one that were accepted. A useful passage that is not marked gold counts against "
    "the critic."
)


def write_report(folder: Location, stopper: Location | None = None) -> Location:
    results = read_json(folder / RESULTS)
    systems, provenance = results["systems"], results["provenance"]
    selections = results.get("selections", [])
    sections = [
        Section.of(tables.quality_table(systems), _SYSTEMS),
        Section.of(tables.dataset_table(systems)),
        Section(
            "Quality against tokens",
            _EQUAL_BUDGET * ("equal-budget" in systems),
            tables.cost_table(systems),
            figures.draw_quality_against_tokens(systems),
        ),
    ]
    if (critic := critic_table(systems)).rows:
        sections.append(Section.of(critic, _CRITIC))
    sections.append(Section.of(tables.endings_table(systems)))
    if results["mining"]:
        sections.append(Section.of(mining_table(results["mining"])))
    if results["training"]:
        curves = read_curves(folder / provenance.get("training", "training") / CURVES)
        image = figures.draw_training(curves) if curves else b""
        sections.append(Section.of(training_table(results["training"]), image=image))
    if (candidates := selection_table(selections)).rows:
        sections.append(Section.of(candidates, _SELECTION))
    if stopper is None and (folder / "stopper" / MANIFEST).is_file():
        stopper = folder / "stopper"
    if stopper and (fitted := open_folder(stopper, "stopper")).result:
        text = " ".join([fitted.result["verdict"], *stopper_notes(fitted.result)[:1]])
        sections.append(trade_off_section(fitted.result, fitted.inputs["keep_quality"], text))
    kept = {name: folder / "trajectories" / name for name in systems}
    kept = {name: path for name, path in kept.items() if path.is_dir()}
    write_page(
        folder / REPORT,
        verdict=verdict_on_training(systems, selections),
        notes=results["notes"],
        sections=sections,
        viewer=pack_viewer(kept, strict_yes_no=provenance["strict_yes_no"]) if kept else b"",
        provenance=provenance,
    )
    return folder / REPORT
