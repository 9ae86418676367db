// Shared by the two sampling kernels.
#include "ranking.glsl"
#include "masked.glsl"

struct Settings {
    float temperature;
    uint top_k;
    float top_p;
    float log_min_p;
    float repeat_penalty;
    uint seed;
};

layout(binding = 0) readonly buffer SettingsByRow { Settings data[]; } settings;
layout(binding = 1) readonly buffer Pages { uint data[]; } pages;

layout(push_constant) uniform Push {
    uint vocabulary;
    uint stride;
    uint pages_per_sequence;
} push;

uint slot_of(uint sequence, uint position) {
    uint page = min(position / PAGE, push.pages_per_sequence - 1);
    return pages.data[sequence * push.pages_per_sequence + page] * PAGE + position % PAGE;
}
