"""Sets all scores side by side: in the metrics file, in the report and in the terminal."""

from stages.core import artifacts, pages, params, paths, report, running, schema, scores, tracking


def main() -> None:
    metrics = scores.gather(paths.EVALUATION, paths.INITIAL_EVALUATION, paths.TEACHER_PIN)
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    content = report.content(
        metrics,
        artifacts.read_manifest(paths.MODEL),
        (paths.INITIAL_EVALUATION, paths.EVALUATION),
        curves,
        artifacts.read_manifest(paths.LAYERS),
        artifacts.read_manifest(paths.SPEED),
        artifacts.read_manifest(paths.LM_EVAL)["metrics"],
    )
    pages.write(paths.REPORT, paths.REPORT_TEMPLATE, **content)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    more = {"lm_eval": content["tasks"], "speed": content["speed"]["metrics"]}
    tracking.conclude(params.wandb(schema.Params), curves, metrics | more, paths.REPORT)
    pages.announce(content, paths.MODEL, paths.REPORT)


if __name__ == "__main__":
    running.run(main)
