# The profiles of the OpenAI-compatible engines extend this file. It is not a profile itself.
engine_url: http://127.0.0.1:18000
max_queue_time: 600
stall_seconds: 600
health: {route: /health}
models_route: /v1/models
on_close_routes: [/v1/completions, /v1/chat/completions]
log:
  info: ['"message":"Download']
benchmark_route: /v1/completions
routes:
  /v1/completions:
    repeatable: true
    unwrap: always
    workload: {first_of: [max_tokens], default: 500}
    tokens: {prompt: [prompt], copies: [best_of, n], stream_usage: true}
    benchmark:
      payload: workergate.engines.openai:completions_sample
      delivered: workergate.engines.openai:tokens_delivered
      concurrency: 10
  /v1/chat/completions:
    repeatable: true
    unwrap: always
    workload: {first_of: [max_completion_tokens, max_tokens], default: 500}
    tokens: {prompt: [messages, tools], copies: [n], stream_usage: true}
    benchmark:
      payload: workergate.engines.openai:chat_sample
      delivered: workergate.engines.openai:tokens_delivered
      concurrency: 10
  /v1/responses:
    repeatable: true
    unwrap: object
    workload: {first_of: [max_output_tokens], default: 500}
    tokens: {prompt: [input, tools, instructions]}
  /v1/messages:
    repeatable: true
    unwrap: always
    workload: {first_of: [max_tokens], default: 500}
    tokens: {prompt: [messages, tools, system]}
  # This route does not run the model, so it waits for no slot.
  /v1/messages/count_tokens: {repeatable: true, unwrap: always, workload: 1, parallel: true}
  /v1/embeddings:
    repeatable: true
    unwrap: object
    workload: workergate.engines.openai:embeddings_workload
    tokens: {prompt: [input], answers: false}
    benchmark: {payload: workergate.engines.openai:embeddings_sample, concurrency: 10}
  /v1/rerank:
    repeatable: true
    unwrap: always
    workload: workergate.engines.openai:pairs_workload
    benchmark: {payload: workergate.engines.openai:rerank_sample, concurrency: 10}
  /v1/score:
    repeatable: true
    unwrap: always
    workload: workergate.engines.openai:pairs_workload
    benchmark: {payload: workergate.engines.openai:score_sample, concurrency: 10}
  /v1/chat/completions/batch:
    repeatable: true
    optional: true
    unwrap: always
    workload: workergate.engines.openai:chat_batch_workload
    tokens: {prompt: [messages], limit: [max_completion_tokens, max_tokens], copies: [n]}
    benchmark:
      payload: workergate.engines.openai:chat_batch_sample
      delivered: workergate.engines.openai:tokens_delivered
      concurrency: 10

  # These routes raise stall_seconds, because a media job sends no byte and changes no token counter
  # until it is done.
  /v1/audio/speech:
    optional: true
    unwrap: object
    parse: workergate.engines.openai_audio:parse_speech
    parse_in_thread: true
    workload: workergate.engines.openai_audio:speech_workload
    stall_seconds: 1800
    benchmark: {payload: workergate.engines.openai_audio:speech_sample, concurrency: 4, runs: 2}
  /v1/audio/speech/batch:
    optional: true
    unwrap: object
    parse: workergate.engines.openai_audio:parse_speech_batch
    parse_in_thread: true
    workload: workergate.engines.openai_audio:speech_batch_workload
    stall_seconds: 1800
    benchmark:
      payload: workergate.engines.openai_audio:speech_batch_sample
      concurrency: 4
      runs: 2
  /v1/audio/generate:
    optional: true
    unwrap: object
    workload: 500
    stall_seconds: 1800
    benchmark: {payload: workergate.engines.openai_audio:sound_sample, concurrency: 2, runs: 1}
  /v1/audio/transcriptions: &transcriptions
    optional: true
    unwrap: always
    needs_model: true
    parse: workergate.engines.openai_audio:parse_recording
    parse_in_thread: true
    workload: workergate.engines.openai_audio:recording_workload
    stall_seconds: 1800
    benchmark: {payload: workergate.engines.openai_audio:recording_sample, concurrency: 4, runs: 2}
  /v1/audio/translations: *transcriptions
  /v1/images/generations:
    optional: true
    unwrap: always
    workload: workergate.engines.openai_visual:image_workload
    stall_seconds: 1800
    benchmark: {payload: workergate.engines.openai_visual:image_sample, concurrency: 2, runs: 1}
  /v1/images/edits:
    optional: true
    unwrap: always
    needs_model: true
    parse: workergate.engines.openai_visual:parse_edit
    parse_in_thread: true
    workload: workergate.engines.openai_visual:image_workload
    stall_seconds: 1800
    benchmark: {payload: workergate.engines.openai_visual:edit_sample, concurrency: 2, runs: 1}
  /v1/videos/sync:
    optional: true
    unwrap: always
    needs_model: true
    parse: workergate.engines.openai_visual:parse_video
    parse_in_thread: true
    workload: workergate.engines.openai_visual:video_workload
    stall_seconds: 14400
    benchmark: {payload: workergate.engines.openai_visual:video_sample, runs: 1}
