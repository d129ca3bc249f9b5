# scripts/package gives this the files of the two .deb packages, and defines version, kubernetes, work and scripts.

# The files are packed as they are.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# The examples and the OpenRC service are there to be copied, so their interpreters are not required.
%global __requires_exclude_from ^/usr/share/
%global _binary_payload w3.xzdio
%global _buildhost coracle
%global clamp_mtime_to_source_date_epoch 1
%global use_source_date_epoch_as_buildtime 1

Name: coracle
Version: %{version}
Release: 1
Summary: Whole Kubernetes node in one binary
License: Apache-2.0
Recommends: ca-certificates, tzdata
Suggests: coracle-kubeadm

%description
coracle stands in for the kubelet, containerd and runc on edge boxes and in
small clusters. By itself, it runs the manifests in /etc/coracle/manifests.

%package kubeadm
Summary: Makes coracle the kubelet of a kubeadm cluster
BuildArch: noarch
Requires: coracle >= %{version}
Provides: kubelet = %{kubernetes}
Conflicts: kubelet

%description kubeadm
It gives coracle.service the name kubelet.service and kubeadm's flags, and
points crictl at coracle's socket.

%install
cp -a "%{work}/coracle/." "%{work}/coracle-kubeadm/." "%{buildroot}"

%files -f %{work}/coracle.files

%files kubeadm -f %{work}/coracle-kubeadm.files

# The scripts are those of the .deb files. rpm gives them the count of versions that will be installed, and dpkg a verb.
%post
if [ "$1" = 1 ]; then set -- configure; else set -- configure upgrade; fi
%include %{scripts}/coracle/postinst

%preun
if [ "$1" = 0 ]; then set -- remove; else set -- upgrade; fi
%include %{scripts}/coracle/prerm

%postun
if [ "$1" = 0 ]; then set -- purge; else set -- upgrade; fi
%include %{scripts}/coracle/postrm

%post kubeadm
set -- configure
%include %{scripts}/coracle-kubeadm/postinst

%postun kubeadm
%include %{scripts}/coracle-kubeadm/postrm
