extends: _comfyui-wrapper.yaml
description: ComfyUI with ACE-Step, text to music
routes:
  /generate/sync:
    workload: 1000
    benchmark:
      # This makes a song of 180 seconds in 65 steps.
      payload:
        input:
          workflow_json:
            checkpoint:
              class_type: CheckpointLoaderSimple
              inputs: {ckpt_name: ace_step_v1_3.5b.safetensors}
            song:
              class_type: TextEncodeAceStepAudio
              inputs:
                clip: [checkpoint, 1]
                tags: folk, acoustic guitar, fiddle, warm voice, 96 BPM
                lyrics: "[verse]\n__RANDOM_WORDS_40__\n\n[chorus]\n__RANDOM_WORDS_20__"
                lyrics_strength: 1
            silence: {class_type: ConditioningZeroOut, inputs: {conditioning: [song, 0]}}
            shifted: {class_type: ModelSamplingSD3, inputs: {model: [checkpoint, 0], shift: 5}}
            tape: {class_type: EmptyAceStepLatentAudio, inputs: {seconds: 180, batch_size: 1}}
            sampler:
              class_type: KSampler
              inputs:
                model: [shifted, 0]
                latent_image: [tape, 0]
                positive: [song, 0]
                negative: [silence, 0]
                seed: __RANDOM_INT__
                sampler_name: euler
                scheduler: simple
                cfg: 4
                steps: 65
                denoise: 1
            sound: {class_type: VAEDecodeAudio, inputs: {samples: [sampler, 0], vae: [checkpoint, 2]}}
            save:
              class_type: SaveAudioMP3
              inputs: {audio: [sound, 0], filename_prefix: benchmark, quality: V0}
