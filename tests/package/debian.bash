# What the parts that install the .deb share.
# shellcheck source=tests/package/box.bash
. ./box.bash
export examples=/usr/share/coracle/examples
state() { systemctl is-active "$1" || true; }
main_pid() { systemctl show --property=MainPID --value coracle; }

# dpkg knows only the libraries that a box must have. Reading the machine's whole database takes the guest minutes.
mkdir -p /var/tmp/dpkg/{info,updates,triggers}
dpkg-query --status libc6 libgcc-s1 libseccomp2 >/var/tmp/dpkg/status
touch /var/tmp/dpkg/info/{libc6,libgcc-s1,libseccomp2}:amd64.list
echo 1 >/var/tmp/dpkg/info/format
mount --bind /var/tmp/dpkg /var/lib/dpkg

# The guest's serial port, looped back, stands in for the sensor's adapter. It serves one container, whose end
# hangs the line up.
ln -s ttyS0 /dev/ttyUSB0
exec 3<>/dev/ttyS0
stty raw -echo <&3
python3 -c 'import fcntl, struct, termios; fcntl.ioctl(3, termios.TIOCMBIS, struct.pack("I", 0x8000))'
serves() { echo "$1" >&3; sleep 1; [[ $(curl -fsS -m 5 http://127.0.0.1:8080/) == "$2" ]]; }
