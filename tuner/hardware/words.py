VENDOR_WORDS = {
    "AMD": ("amd", "authenticamd", "advanced micro"),
    "Intel": ("intel", "genuineintel"),
    "NVIDIA": ("nvidia",),
    "Apple": ("apple",),
    "Arm": ("arm",),
    "Qualcomm": ("qualcomm",),
}
EMULATOR_WORDS = (
    "emulat",
    "simulator",
    "llvmpipe",
    "softpipe",
    "swiftshader",
    "basic render driver",
)
INTEGRATED_CHIP_WORDS = """gfx700 gfx703 gfx705 gfx801 gfx810 gfx902 gfx909 gfx90c gfx1013 gfx1033 gfx1035 gfx1036 gfx1103 gfx115
beavercreek winterpark loveland devastator scrapper spectre spooky kalindi mullins kaveri kabini carrizo bristol stoney raven picasso renoir lucienne cezanne vangogh
rembrandt raphael mendocino phoenix strix""".split()
