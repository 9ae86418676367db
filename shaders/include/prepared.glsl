// Activations as prepare.comp wrote them: by token, then block.
layout(binding = 1) STREAMED buffer Prepared { uvec4 data[]; } prepared;
layout(binding = 2) STREAMED buffer ActScales { uvec2 data[]; } act_scales;
