extends: _comfyui-wrapper.yaml
description: ComfyUI with Wan 2.2 14B, text to video
routes:
  /generate/sync:
    workload: 10000
    benchmark:
      # This makes 81 frames of 640x640 in 20 steps: ten by the high-noise expert, and ten by the
      # low-noise one.
      payload:
        input:
          workflow_json:
            encoder:
              class_type: CLIPLoader
              inputs: {clip_name: umt5_xxl_fp8_e4m3fn_scaled.safetensors, type: wan}
            wanted:
              class_type: CLIPTextEncode
              inputs: {clip: [encoder, 0], text: A slow camera move past __RANDOM_WORDS_8__}
            unwanted:
              class_type: CLIPTextEncode
              inputs: {clip: [encoder, 0], text: "blurred, frozen, captions"}
            early_model:
              class_type: UNETLoader
              inputs:
                unet_name: wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors
                weight_dtype: default
            late_model:
              class_type: UNETLoader
              inputs:
                unet_name: wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors
                weight_dtype: default
            early_shifted: {class_type: ModelSamplingSD3, inputs: {model: [early_model, 0], shift: 8}}
            late_shifted: {class_type: ModelSamplingSD3, inputs: {model: [late_model, 0], shift: 8}}
            canvas:
              class_type: EmptyHunyuanLatentVideo
              inputs: {width: 640, height: 640, length: 81, batch_size: 1}
            early:
              class_type: KSamplerAdvanced
              inputs: &sampling
                model: [early_shifted, 0]
                latent_image: [canvas, 0]
                positive: [wanted, 0]
                negative: [unwanted, 0]
                noise_seed: __RANDOM_INT__
                sampler_name: euler
                scheduler: simple
                cfg: 3.5
                steps: 20
                start_at_step: 0
                end_at_step: 10
                add_noise: enable
                return_with_leftover_noise: enable
            late:
              class_type: KSamplerAdvanced
              inputs:
                <<: *sampling
                model: [late_shifted, 0]
                latent_image: [early, 0]
                start_at_step: 10
                end_at_step: 20
                add_noise: disable
                return_with_leftover_noise: disable
            decoder: {class_type: VAELoader, inputs: {vae_name: wan_2.1_vae.safetensors}}
            frames: {class_type: VAEDecode, inputs: {samples: [late, 0], vae: [decoder, 0]}}
            film: {class_type: CreateVideo, inputs: {images: [frames, 0], fps: 16}}
            save:
              class_type: SaveVideo
              inputs: {video: [film, 0], filename_prefix: benchmark, format: auto, codec: auto}
