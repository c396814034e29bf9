# TensorRT-LLM serves /prometheus/metrics, with its queue and cache gauges, only with these.
return_perf_metrics: true
enable_iter_perf_stats: true
