# Included by the wheel's build alone, to need no newer C++ library than manylinux_2_28 promises.
#
# The binary links MTC_OLD_LIBSTDCXX, and takes the few functions which that lacks from the
# compiler's archive, as Red Hat's toolsets do. Linking the whole library statically would give it
# other locales and exception state than torch's. Both come before torch's libraries, which export
# their own copies of such functions in some builds and not in others.
link_libraries(${MTC_OLD_LIBSTDCXX} -l:libstdc++.a)
add_link_options(LINKER:--exclude-libs,ALL LINKER:--gc-sections LINKER:--strip-all)
# <iostream> names this only to have the standard streams set up, as they are once torch is loaded.
# The archive's definition would set them up a second time.
add_link_options(LINKER:--defsym=_ZSt21ios_base_library_initv=0)
# The map begins with what was taken from the archive.
add_link_options(LINKER:-Map=link.map)
