# scripts/package/build runs nfpm on this, in a folder where root/ has the files.
name: krpingd
version: ${VERSION}
arch: ${ARCH}
section: net
license: MIT
maintainer: The krpingd authors
description: |-
  Test RDMA links through the krping file, with no kernel module
  krpingd mounts the control file of the krping module from user space, and
  has perftest, rping, kdapltest and dtest too. It drives NICs through rdma-core,
  and speaks iWARP and RoCEv2 itself where there is none.
contents:
  - {src: root/bin/*, dst: /usr/bin/}
  # Other packages have these names in /usr/bin.
  - {src: root/lib/krpingd, dst: /usr/lib/krpingd, type: tree}
  - {src: root/share/doc/krpingd, dst: /usr/share/doc/krpingd, type: tree}
  - {src: root/share/man/man1/*, dst: /usr/share/man/man1/}
  - {src: root/share/bash-completion/completions/krpingd, dst: /usr/share/bash-completion/completions/krpingd}
  - {src: root/share/fish/vendor_completions.d/krpingd.fish, dst: /usr/share/fish/vendor_completions.d/krpingd.fish}
  - {src: root/share/zsh/site-functions/_krpingd, dst: /usr/share/zsh/vendor-completions/_krpingd, packager: deb}
  - {src: root/share/zsh/site-functions/_krpingd, dst: /usr/share/zsh/site-functions/_krpingd, packager: rpm}
  - {src: krpingd.service, dst: /usr/lib/systemd/system/krpingd.service}
  - {src: start, dst: /etc/krpingd/start, type: config|noreplace}
  - {src: environment, dst: /etc/krpingd/environment, type: config|noreplace}
scripts:
  postinstall: after-install
  preremove: before-removal
overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})", libibverbs1, librdmacm1, passwd]
    recommends: [fuse3, ibverbs-providers, rdma-core]
  rpm:
    depends: ["glibc >= ${GLIBC}", "libibverbs.so.1()(64bit)", "librdmacm.so.1()(64bit)", /usr/sbin/useradd]
    recommends: [fuse3, rdma-core]
